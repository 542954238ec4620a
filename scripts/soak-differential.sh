#!/usr/bin/env bash
# Runs so many programs of the differential tester, each seed once, and adds up the counts.
#
#   scripts/soak-differential.sh PROGRAMS [FIRST_SEED]
#
# Programs spend most of their time waiting, so several blocks run on each core. Each block has
# a network of its own, since closed connections would use up the ports.
set -euo pipefail
cd "$(dirname "$0")/.."
programs=$1 first=${2:-0} block=2000
tests=(TestSimulator TestSharedMemory TestSimulator TestBackground/sim TestSharedMemory TestSimulator TestSimulator TestBackground/shm)

logs=$(mktemp -d)
echo "The logs are in $logs."
go test -C integration -c -o "$logs/tester" ./differential

status=0
for ((i = 0; i * block < programs; i++)); do
	echo "${tests[i % ${#tests[@]}]} $((first + i * block))"
done | GOGC=400 xargs -L 1 -P "$((8 * $(nproc)))" unshare --map-root-user --net sh -c '
	ip link set lo up
	"$0/tester" -test.v -test.timeout 0 -test.run "^$2\$" -programs "$1" -seed "$3" -failures 3 -shrink 10s >"$0/$3.log" 2>&1 ||
		{ echo "$2 fails: see $0/$3.log"; exit 1; }' "$logs" "$block" || status=$?

cat "$logs"/*.log | awk '
	/^=== RUN/ { test = $3 }
	$3 == "programs" && /agree/ { sum[test ": programs that agree"] += $2 }
	$4 == "had" || $4 == "needed" { n = $2; $1 = $2 = ""; sub(/\. .*/, ""); sum[test ":" substr($0, 2)] += n }
	END { for (what in sum) printf "%9d %s\n", sum[what], what }' | sort -k 2
exit "$status"
