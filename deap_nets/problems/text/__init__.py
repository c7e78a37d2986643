"""A reward on the text that a language model generates."""
