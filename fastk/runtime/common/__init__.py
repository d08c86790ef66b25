"""Process, file and download helpers that know nothing about models."""
