"""Everything about llama-server before it runs: its build, the hardware and the plan."""
