"""Streamable HTTP for both protocol eras, as a driver of the SDK's kernel."""
