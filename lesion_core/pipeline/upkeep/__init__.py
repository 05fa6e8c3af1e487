"""Looking after a workspace: status, verify, gc and forget."""
