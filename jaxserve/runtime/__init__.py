"""Runs plans on devices: the state that lives there, the compiled programs, and sampling."""
