"""Stored responses, and the conversations that they make."""
