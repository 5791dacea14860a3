"""The warm cache: conversations that outlive the slot they were read into."""
