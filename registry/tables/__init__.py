"""Reading tables as people save them, for the problems that take one."""
