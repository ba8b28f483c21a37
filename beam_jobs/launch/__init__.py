"""What only the launcher does: planning, choosing a runner, holding the folder and showing progress."""
