"""Queries and other reads: predicates, index selection, planning, execution and the change feed."""
