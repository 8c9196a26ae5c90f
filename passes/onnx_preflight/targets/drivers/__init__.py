"""One file for each runtime. The worker process runs it by path, and nothing imports it."""
