"""Parsers for the file syntaxes that several import formats use."""
