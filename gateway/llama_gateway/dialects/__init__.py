"""Each API's wire shape. Inside the gateway, every conversation is an OpenAI chat request."""
