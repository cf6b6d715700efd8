"""Follows objects from frame to frame, and tells when one comes, changes zone and leaves. No I/O, and no clock."""
