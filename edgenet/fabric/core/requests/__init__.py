"""The origin's side of a request: admission, the table of open requests, and retries."""
