"""The `wan-sp` command. Each subcommand imports torch only once its arguments are known to be sound."""
