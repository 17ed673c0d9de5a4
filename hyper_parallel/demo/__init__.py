"""GPT-2 as a user would write it, and the plan that shards it."""
