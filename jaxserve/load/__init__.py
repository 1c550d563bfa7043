"""What `bench` and `simulate` share: the requests to send, and what is made of their timings."""
