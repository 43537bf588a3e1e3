"""Sync an account whenever someone logs in, without slowing the log-in.

The application only says what happened: callq.do_action("login", user_id)
"""

import callq


@callq.action("login", background={"queue": "accounts", "unique": True})
def sync_account(user_id):
    print(f"syncing account {user_id}")
