"""The settings of every command, by topic. Each is also a flag, and a key of config.toml."""
