"""The responses that stay open.

call        a call's events and result, on the side of the worker that runs it
leg         one part of such a response, which nginx asks of any worker
resumed     the rest of such a response, for a client that sends Last-Event-ID
standalone  a session's GET stream; reader has what it shares with a resumed stream
listen      a modern subscription
"""
