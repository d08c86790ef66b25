"""Test-time adaptation: scoring a target while temporary weights adapt to it."""
