"""From options as users give them to a Plan: read the machine and the context, then call the policies."""
