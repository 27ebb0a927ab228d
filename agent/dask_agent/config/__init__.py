"""Config as received and as sent."""
