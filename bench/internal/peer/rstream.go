package peer

import (
	"fmt"
	"strings"

	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/rdmanet"
)

// RStream names rsockets' rstream.
const RStream trial.ContenderName = "rstream"

// RStreamEcho is rstream's ping-pong, in its default way of waiting, which is to poll.
func RStreamEcho(size settings.Size) trial.Contender {
	return program{
		name: RStream, file: "rstream", debianPackage: "rdmacm-utils",
		suits:     onRDMA,
		refused:   "Connection refused",
		parse:     parseRStream,
		coldCount: uint64(min(1000, 4*settings.MiB/size)),
		arguments: func(s side) ([]string, error) {
			addressFlag := "-b"
			if s.client {
				addressFlag = "-s"
			}
			return []string{
				addressFlag, s.server.Addr().String(), "-p", fmt.Sprint(s.server.Port()),
				"-S", fmt.Sprint(int64(size)), "-C", "1", "-I", fmt.Sprint(s.count),
			}, nil
		},
	}.contender()
}

func onRDMA(r trial.Route) bool { return r.Transport == rdmanet.RDMA }

// parseRStream gives round trips. The program's usec/xfer is half of one.
func parseRStream(output string, count uint64) (trial.Timing, error) {
	const column = 7
	oneWay, err := figure(output, "usec/xfer", column, strings.Fields)
	if err != nil {
		return trial.Timing{}, err
	}
	return atRate(count, 1e6/(2*oneWay)), nil
}
