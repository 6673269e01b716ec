"""The lm-eval plugin: the `farl_<measure>_<set>` tasks, and engines on lm-eval's backends."""
