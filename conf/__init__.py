"""The built-in YAML files; installed as `tpuexp.conf`."""
