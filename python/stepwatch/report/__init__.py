"""Reads a record and renders its verdict."""
