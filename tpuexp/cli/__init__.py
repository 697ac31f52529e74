"""The command line. Each command is one module here, and one row of `main.COMMANDS`."""
