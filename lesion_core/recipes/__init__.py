"""Recipes: their settings, their schema, and the built-in ones."""
