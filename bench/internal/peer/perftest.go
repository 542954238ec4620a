package peer

import (
	"bytes"
	"fmt"
	"os/exec"
	"strings"
	"time"

	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/internal/settings"
)

// WriteBW names perftest's ib_write_bw.
const WriteBW trial.ContenderName = "ib_write_bw"

// WriteBWOneWay is ib_write_bw, which writes one registered buffer to another and
// copies nothing. The clock stops when the last write has been acknowledged.
func WriteBWOneWay(size settings.Size) trial.Contender {
	p := perftest(WriteBW, "-s", fmt.Sprint(int64(size)), "--noPeak")
	p.parse = func(output string, count uint64) (trial.Timing, error) { return parseWriteBW(output, count, size) }
	p.coldCount = uint64(32 * settings.MiB / size)
	return p.contender()
}

// A latency that perftest prints is a whole round trip for reads and atomic
// operations, and half of one for writes and sends.
const (
	wholeTrip = 1
	halfTrip  = 2
)

// WriteLatency is ib_write_lat, whose sides write to each other in turn.
func WriteLatency(size settings.Size) trial.Contender {
	return sizedLatency("ib_write_lat", size, halfTrip)
}

// SendLatency is ib_send_lat, whose sides send to each other in turn.
func SendLatency(size settings.Size) trial.Contender {
	return sizedLatency("ib_send_lat", size, halfTrip)
}

// ReadLatency is ib_read_lat.
func ReadLatency(size settings.Size) trial.Contender {
	return sizedLatency("ib_read_lat", size, wholeTrip)
}

// FetchAddLatency is ib_atomic_lat with fetch-and-add.
func FetchAddLatency() trial.Contender { return atomicLatency("FETCH_AND_ADD") }

// CompareSwapLatency is ib_atomic_lat with compare-and-swap.
func CompareSwapLatency() trial.Contender { return atomicLatency("CMP_AND_SWAP") }

func sizedLatency(name trial.ContenderName, size settings.Size, parts float64) trial.Contender {
	return latency(perftest(name, "-s", fmt.Sprint(int64(size))), size, parts)
}

func atomicLatency(operation string) trial.Contender {
	return latency(perftest("ib_atomic_lat", "-A", operation), 8, wholeTrip)
}

func latency(p program, size settings.Size, parts float64) trial.Contender {
	p.parse = func(output string, count uint64) (trial.Timing, error) { return parseLatency(output, count, parts) }
	p.coldCount = uint64(min(1000, 4*settings.MiB/size))
	return p.contender()
}

// perftest returns one of its programs. They meet over TCP by default. With
// --rdma_cm a server spins even if it has no part in the work, which takes time
// from Soft-RoCE.
func perftest(name trial.ContenderName, options ...string) program {
	return program{
		name: name, file: string(name), debianPackage: "perftest",
		suits:   onRDMA,
		refused: "Couldn't connect to",
		arguments: func(s side) ([]string, error) {
			port, err := portOf(s.local)
			if err != nil {
				return nil, err
			}
			args := append([]string{
				"-d", port.device, "-i", port.number, "-p", fmt.Sprint(s.server.Port()),
				"-n", fmt.Sprint(s.count), "--CPU-freq",
			}, options...)
			switch {
			case s.client:
				args = append(args, s.server.Addr().String())
			case binds(string(name)):
				args = append(args, bindFlag, s.local.String())
			}
			return args, nil
		},
	}
}

const bindFlag = "--bind_source_ip"

// binds reports whether the installed version's server can be given an address.
// Otherwise it waits for its client on every address.
func binds(file string) bool {
	help, _ := exec.Command(file, "-h").Output()
	return bytes.Contains(help, []byte(bindFlag))
}

// parseLatency reads microseconds, of which so many parts make a round trip.
func parseLatency(output string, count uint64, parts float64) (trial.Timing, error) {
	const median, mean, p99 = 4, 5, 7 // columns
	var trip [p99 + 1]time.Duration
	for _, column := range []int{median, mean, p99} {
		microseconds, err := figure(output, "t_typical[usec]", column, strings.Fields)
		if err != nil {
			return trial.Timing{}, err
		}
		trip[column] = time.Duration(microseconds * parts * float64(time.Microsecond))
	}
	return trial.Timing{Ops: count, Elapsed: time.Duration(count) * trip[mean], P50: trip[median], P99: trip[p99]}, nil
}

// parseWriteBW reads the average bandwidth, whose MB is 2^20 bytes. The message
// rate beside it has too few digits for large messages.
func parseWriteBW(output string, count uint64, size settings.Size) (trial.Timing, error) {
	const column = 3
	mebibytes, err := figure(output, "BW average[M", column, strings.Fields)
	if err != nil {
		return trial.Timing{}, err
	}
	return atRate(count, mebibytes*float64(settings.MiB)/float64(size)), nil
}
