"""Certificates, logins, and the set-up of a broker that requires them."""
