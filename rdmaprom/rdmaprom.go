// Package rdmaprom exports [rdmanet.Stats] to Prometheus:
//
//	prometheus.MustRegister(rdmaprom.NewCollector())
//
// Labels hold only the names of transports and reason codes, so the number of
// series is small and fixed. docs/observability.md lists the metrics.
package rdmaprom

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/rdmanet"
)

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("rdmanet_"+name, help, labels, nil)
}

var (
	opened       = describe("connections_opened_total", "Connections, by the transport that they began on.", "transport")
	open         = describe("connections", "Open connections, by the transport that they are on.", "transport")
	read         = describe("read_bytes_total", "Bytes read, by the way that they took.", "transport")
	written      = describe("written_bytes_total", "Bytes written, by the way that they took.", "transport")
	overflowed   = describe("overflow_bytes_total", "Bytes that went by TCP because their ring was full and nobody read it.", "direction")
	fallbacks    = describe("fallbacks_total", "Connections that began on TCP.", "reason")
	moves        = describe("moves_total", "Connections that moved to TCP.", "reason")
	upgrades     = describe("upgrades_total", "Connections that began on TCP and have come to the transport.", "transport")
	returns      = describe("returns_total", "Times that a connection has come back to the transport after a move.", "transport")
	stall        = describe("move_stall_seconds_total", "Time that streams stood still before their moves.")
	longestStall = describe("move_stall_max_seconds", "The longest time that one stream stood still for its move.")
	pinned       = describe("pinned_bytes", "Memory that RDMA rings and queues hold.")
	pinnedLimit  = describe("pinned_limit_bytes", "The budget of pinned memory.")
	memory       = describe("memory_bytes", "Memory that rings have drawn from the budget.")
	memoryLimit  = describe("memory_limit_bytes", "The budget for rings.")
	shutDoors    = describe("shut_doors", "Listeners that cannot offer a transport.", "transport", "reason")
)

// NewCollector returns a collector of the process's totals.
func NewCollector() prometheus.Collector { return collector{} }

type collector struct{}

func (collector) Describe(out chan<- *prometheus.Desc) {
	for _, d := range []*prometheus.Desc{opened, open, read, written, overflowed, fallbacks, moves, upgrades, returns, stall, longestStall, pinned, pinnedLimit, memory, memoryLimit, shutDoors} {
		out <- d
	}
}

func (collector) Collect(out chan<- prometheus.Metric) {
	counter := func(d *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(d, prometheus.CounterValue, value, labels...)
	}
	gauge := func(d *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(d, prometheus.GaugeValue, value, labels...)
	}
	s := rdmanet.Stats()
	for transport, t := range s.Transports {
		counter(opened, float64(t.Opened), transport.String())
		counter(upgrades, float64(t.Upgrades), transport.String())
		counter(returns, float64(t.Returns), transport.String())
		gauge(open, float64(t.Open), transport.String())
		counter(read, float64(t.BytesRead), transport.String())
		counter(written, float64(t.BytesWritten), transport.String())
	}
	counter(overflowed, float64(s.OverflowRead), "read")
	counter(overflowed, float64(s.OverflowWritten), "written")
	// Counters start at zero, or rate() would miss their first event.
	for _, code := range reason.Codes() {
		counter(fallbacks, float64(s.Fallbacks[rdmanet.ReasonCode(code)]), string(code))
		counter(moves, float64(s.Moves[rdmanet.ReasonCode(code)]), string(code))
	}
	counter(stall, s.TotalStall.Seconds())
	gauge(longestStall, s.LongestStall.Seconds())
	gauge(pinned, float64(s.PinnedBytes))
	gauge(pinnedLimit, float64(s.PinnedLimit))
	gauge(memory, float64(s.MemoryBytes))
	gauge(memoryLimit, float64(s.MemoryLimit))

	doors := map[[2]string]float64{}
	for _, d := range s.ShutDoors {
		doors[[2]string{d.Transport.String(), string(d.Code)}]++
	}
	for labels, n := range doors {
		gauge(shutDoors, n, labels[:]...)
	}
}
