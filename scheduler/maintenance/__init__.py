"""What a pass does besides running hooks: it stores declared schedules, and prunes the history."""
