"""Integrations for trainers that need more than an iterable. Each module imports only its own trainer."""
