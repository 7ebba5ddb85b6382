"""Fits as JSON documents. Their field names are those of docs/saving.md, whatever the classes call them."""
