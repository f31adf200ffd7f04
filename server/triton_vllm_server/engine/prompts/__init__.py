"""From a request's texts, chats and pictures to what vLLM's core takes."""
