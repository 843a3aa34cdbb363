"""Operations on a whole store: index builds, cleanup, verification, dumps, salvage and upgrades."""
