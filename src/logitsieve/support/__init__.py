"""Small tools that know nothing of sampling."""
