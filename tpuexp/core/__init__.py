"""What every other part uses: errors, events, atomic writes and child processes."""
