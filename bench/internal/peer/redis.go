package peer

import (
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/go-rdma/rdma/bench/internal/trial"
)

// Redis names redis-benchmark against redis-server.
const Redis trial.ContenderName = "redis"

// RedisGet is one client's GETs of 8-byte values over TCP, without pipelining,
// after as many SETs among so many keys. It runs on one host only.
func RedisGet(keys int) trial.Contender {
	c := program{
		name: Redis, file: "redis-benchmark", serverFile: "redis-server", debianPackage: "redis-server",
		suits:   func(r trial.Route) bool { return !r.Remote && !onRDMA(r) },
		refused: "Connection refused",
		parse:   parseRedisGet,
		arguments: func(s side) ([]string, error) {
			host, port := s.server.Addr().String(), fmt.Sprint(s.server.Port())
			if !s.client {
				return []string{"--bind", host, "--port", port, "--save", "", "--dbfilename", "bench-" + port}, nil
			}
			return []string{"-h", host, "-p", port, "-c", "1", "-d", "8", "-r", fmt.Sprint(keys), "-n", fmt.Sprint(s.count), "-t", "set,get", "--csv"}, nil
		},
		coldCount: 2000, // its clock has milliseconds
	}.contender()
	// redis-benchmark spins for ever if its server does not listen yet.
	connect := c.Connect
	c.Connect = func(s trial.Setup, server trial.Address) (trial.Client, error) {
		for start := time.Now(); ; time.Sleep(retryPause) {
			probe, err := net.Dial("tcp", string(server))
			if err == nil {
				_ = probe.Close()
				return connect(s, server)
			}
			if time.Since(start) > startLimit {
				return nil, err
			}
		}
	}
	c.Audit = func(trial.Setup) (trial.Label, error) { return trial.TCP, nil }
	return c
}

func parseRedisGet(output string, count uint64) (trial.Timing, error) {
	const rateColumn, medianColumn = 1, 4
	cells := func(line string) []string { return commas(strings.ReplaceAll(line, `"`, "")) }
	rate, err := figure(output, `"SET"`, rateColumn, cells)
	if err != nil {
		return trial.Timing{}, err
	}
	timing := atRate(count, rate)
	milliseconds, err := figure(output, `"SET"`, medianColumn, cells)
	timing.P50 = time.Duration(milliseconds * float64(time.Millisecond))
	return timing, err
}
