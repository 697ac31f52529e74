"""The command line. `main.COMMANDS` lists the commands, and says how to add one."""
