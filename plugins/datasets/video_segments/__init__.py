"""Posed videos in the Context-as-Memory layout: frames, Unreal poses, and a table of segments."""
