#!/usr/bin/env bash
# Runs a command on the first of three hosts that reach only each other: ssh-hosts.sh COMMAND...
# They are node1 to node3, in namespaces that end with the command, each with a real sshd. It needs root.
#
# As on Debian, a host's own name is 127.0.1.1 to itself. Each has its own /etc/hosts and /run/local, and shares
# all other files. Port 22 takes root's usual key, and port 2222 only /run/keys/other. The name "stranger" is
# node3 too, but its key is not known under that name.
set -euo pipefail

# Installing the package would start a server on this machine's own port 22.
server=${CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tfwire}/openssh-server
if [ $$ != 1 ]; then
    if [ ! -d "$server" ]; then
        mkdir -p "$(dirname "$server")"
        work=$(mktemp -d "$server.XXXXXX")
        (cd "$work" && apt-get -qq -o APT::Sandbox::User=root download openssh-server && dpkg -x ./*.deb root)
        mv --no-target-directory "$work/root" "$server" || test -d "$server"
        rm -r "$work"
    fi
    exec unshare --pid --fork --kill-child --mount-proc --net --uts "$0" "$@"
fi

mount -t tmpfs -o mode=755 none /run
mkdir -p /run/{sshd,keys,local,hosts,home/.ssh}
printf '%s\n' 'root:*:0:0::/run/home:/bin/sh' 'sshd:*:100:65534::/run/sshd:/bin/false' > /run/passwd
mount --bind /run/passwd /etc/passwd
echo -e 'passwd: files\ngroup: files\nhosts: files' > /run/nsswitch.conf
mount --bind /run/nsswitch.conf /etc/nsswitch.conf
unset UCX_NET_DEVICES OMPI_MCA_btl_tcp_if_include OMPI_MCA_oob_tcp_if_include SSH_AUTH_SOCK

for key in /run/keys/{host,other} /run/home/.ssh/id_ed25519; do ssh-keygen -q -t ed25519 -N '' -f "$key"; done
echo "node?,192.0.2.?,[node?]:2222 $(cat /run/keys/host.pub)" > /run/home/.ssh/known_hosts
# From version 9.8 the server has programs of its own for a session.
for part in session auth; do
    if [ -x "$server/usr/lib/openssh/sshd-$part" ]; then echo "Sshd${part}Path $server/usr/lib/openssh/sshd-$part"; fi
done > /run/sshd_config
cat >> /run/sshd_config << END
Port 22
Port 2222
HostKey /run/keys/host
AuthorizedKeysFile /run/home/.ssh/id_ed25519.pub
PasswordAuthentication no
PidFile none
SetEnv "HOME=$HOME"
Match LocalPort 2222
    AuthorizedKeysFile /run/keys/other.pub
END

ip link add switch up type bridge
for n in 1 2 3; do
    {
        echo -e "127.0.0.1 localhost\n127.0.1.1 node$n\n192.0.2.3 stranger"
        for other in 1 2 3; do [ $other = $n ] || echo "192.0.2.$other node$other"; done
    } > /run/hosts/node$n
    mkfifo /run/ready$n
    # shellcheck disable=SC2016 # The inner shell expands it.
    unshare --net --uts --mount sh -ec '
        hostname "$1" && mount --bind "/run/hosts/$1" /etc/hosts && mount -t tmpfs none /run/local
        ip link set lo up && "$2" -f /run/sshd_config && echo > "$3" && exec sleep infinity' \
        - node$n "$server/usr/sbin/sshd" /run/ready$n &
    host[n]=$!
    read -r -t 30 <> /run/ready$n
    ip link add node$n up master switch type veth peer name eth0 netns "${host[n]}"
    nsenter --target "${host[n]}" --net sh -c "ip address add 192.0.2.$n/24 dev eth0 && ip link set eth0 up"
    echo "${host[n]}" > /run/hosts/node$n.pid
done

# As process 1, this shell collects whatever the command leaves.
nsenter --target "${host[1]}" --net --uts --mount --wdns="$PWD" "$@" || exit
