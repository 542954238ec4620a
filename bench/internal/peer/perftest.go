package peer

import (
	"bytes"
	"fmt"
	"os/exec"
	"strings"

	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/internal/settings"
)

// WriteBW names perftest's ib_write_bw.
const WriteBW trial.ContenderName = "ib_write_bw"

// WriteBWOneWay is ib_write_bw, which writes one registered buffer to another and
// copies nothing. The clock stops when the last write has been acknowledged.
func WriteBWOneWay(size settings.Size) trial.Contender {
	return program{
		name: WriteBW, file: string(WriteBW), debianPackage: "perftest",
		suits:     onRDMA,
		refused:   "Unable to perform rdma_client function",
		parse:     func(output string, count uint64) (trial.Timing, error) { return parseWriteBW(output, count, size) },
		coldCount: uint64(32 * settings.MiB / size),
		arguments: func(s side) ([]string, error) {
			port, err := portOf(s.local)
			if err != nil {
				return nil, err
			}
			args := []string{
				"--rdma_cm", "-d", port.device, "-i", port.number, "-p", fmt.Sprint(s.server.Port()),
				"-s", fmt.Sprint(int64(size)), "-n", fmt.Sprint(s.count), "--noPeak", "--CPU-freq",
			}
			switch {
			case s.client:
				args = append(args, s.server.Addr().String())
			case writeBWBinds():
				args = append(args, bindFlag, s.local.String())
			}
			return args, nil
		},
	}.contender()
}

const bindFlag = "--bind_source_ip"

// writeBWBinds reports whether the installed version's server can be given an
// address. Otherwise it waits for its client on every RDMA device, though on no
// TCP port.
func writeBWBinds() bool {
	help, _ := exec.Command(string(WriteBW), "-h").Output()
	return bytes.Contains(help, []byte(bindFlag))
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
