"""From overrides and YAML to a validated experiment."""
