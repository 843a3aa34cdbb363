"""Agent state: what a long-running agent needs to resume after a crash, or to hand a task to another agent."""
