"""What the bot shows in the chat."""
