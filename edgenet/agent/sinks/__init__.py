"""Where results go: callers, the results topic, a log, metrics and Home Assistant."""
