"""Where jobs are kept. Private: `contract` says what every store does, and `link` is the way to call one."""
