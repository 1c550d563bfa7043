"""One engine over several hosts: the leader's calls on its runner, repeated on every follower's."""
