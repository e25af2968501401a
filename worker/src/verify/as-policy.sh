# Runs a command as the verifier's `policy_user`. The lines before these say who that is.
if setpriv --reuid="$uid" --regid="$gid" --clear-groups true 2>/dev/null; then
    exec setpriv --reuid="$uid" --regid="$gid" --clear-groups --no-new-privs -- "$@"
fi
# BusyBox's setpriv cannot change users.
exec su -m -s /bin/sh -c 'exec "$0" "$@"' -- "$USER" "$@"
