package main

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/cmd/rdmanet/internal/doctor"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/rdmanet"
)

var (
	withoutRDMA = []rdmanet.Transport{rdmanet.TCP, rdmanet.SharedMemory}
	withRDMA    = []rdmanet.Transport{rdmanet.TCP, rdmanet.SharedMemory, rdmanet.RDMA}
)

func exitOf(t *testing.T, p *lab.Process) exitCode {
	t.Helper()
	var exit *lab.ExitError
	if errors.As(p.Wait(t), &exit) {
		return exitCode(exit.Code)
	}
	return exitOK
}

func reportOf(t *testing.T, p *lab.Process, want exitCode) (report doctor.Report) {
	t.Helper()
	code := exitOf(t, p)
	require.Equal(t, want, code, p.Output())
	require.NoError(t, json.Unmarshal([]byte(p.Output()), &report))
	for _, f := range report.Findings {
		assert.Equal(t, f.Status == doctor.OK, f.Fix == "", "%+v", f)
	}
	return report
}

// finding returns the first one with the given check and status.
func finding(t *testing.T, r doctor.Report, check doctor.Check, status doctor.Status) doctor.Finding {
	t.Helper()
	i := slices.IndexFunc(r.Findings, func(f doctor.Finding) bool { return f.Check == check && f.Status == status })
	require.GreaterOrEqual(t, i, 0, "no %s with %s in %+v", check, status, r)
	return r.Findings[i]
}

// requireCause requires that one check fails, and with it the connection.
func requireCause(t *testing.T, r doctor.Report, check doctor.Check, code reason.Code, fix string) {
	t.Helper()
	for _, f := range r.Findings {
		if f.Status == doctor.Fail {
			assert.Contains(t, []doctor.Check{check, doctor.Connection}, f.Check, "%+v", f)
		}
	}
	cause := finding(t, r, check, doctor.Fail)
	assert.Equal(t, code, cause.Code)
	assert.Contains(t, cause.Fix, fix)
	assert.Equal(t, cause.Fix, finding(t, r, doctor.Connection, doctor.Fail).Fix)
	assert.Equal(t, withoutRDMA, r.Transports)
}

func skipWithDevice(t *testing.T) {
	if devices, _ := os.ReadDir("/sys/class/infiniband"); len(devices) > 0 {
		t.Skip("needs a machine without an RDMA device")
	}
}

func startDoctor(t *testing.T, env ...string) *lab.Process {
	return lab.Loopback().Start(t, "tool", lab.Options{Args: []string{"doctor", "--json"}, Env: env})
}

func TestDoctorWithoutADevice(t *testing.T) {
	skipWithDevice(t)
	leak.Check(t)
	r := reportOf(t, startDoctor(t), exitOK)
	assert.Equal(t, doctor.Warn, r.Status)
	assert.Equal(t, withoutRDMA, r.Transports)
	assert.Equal(t, reason.NoDevice, finding(t, r, doctor.Device, doctor.Warn).Code)

	code, stdout, stderr := invoke("doctor", "--require", "rdma")
	assert.Equal(t, exitFailed, code)
	assert.Regexp(t, `(?m)^warn  device .*\[no-device\]\n +\$ sudo modprobe`, stdout)
	assert.Contains(t, stderr, "rdma is required")
	code, _, _ = invoke("doctor", "--require", "rdma,shm")
	assert.Equal(t, exitOK, code)
}

func TestDoctorFailsIfNoAllowedTransportWorks(t *testing.T) {
	skipWithDevice(t)
	leak.Check(t)
	r := reportOf(t, startDoctor(t, "RDMANET_TRANSPORTS=rdma"), exitFailed)
	assert.Empty(t, r.Transports)
	assert.Equal(t, "rdma", finding(t, r, doctor.Connection, doctor.Fail).Subject)
	reportOf(t, startDoctor(t, "RDMANET_TRANSPORTS=rdma,tcp"), exitOK)
}

func TestDoctorGoesOnAfterABadVariable(t *testing.T) {
	leak.Check(t)
	r := reportOf(t, startDoctor(t, "RDMANET_SPIN=fast", "RDMANET_DEVICE=x", "RDMANET_TRANSPORTS=shm"), exitFailed)
	assert.Equal(t, "RDMANET_SPIN", finding(t, r, doctor.Variables, doctor.Fail).Subject)
	assert.Contains(t, finding(t, r, doctor.Variables, doctor.Warn).Detail, "RDMANET_DEVICES")
	assert.Equal(t, reason.Disabled, finding(t, r, doctor.Connection, doctor.Warn).Code)
	assert.Equal(t, []rdmanet.Transport{rdmanet.SharedMemory}, r.Transports)
}

func TestDoctorTriesTheDoorFolder(t *testing.T) {
	leak.Check(t)
	dir := filepath.Join(t.TempDir(), "doors")
	env := []string{"RDMANET_DOOR_DIR=" + dir + "/", "RDMANET_TRANSPORTS=shm,tcp"}
	f := finding(t, reportOf(t, startDoctor(t, env...), exitFailed), doctor.Variables, doctor.Fail)
	assert.Equal(t, "RDMANET_DOOR_DIR", f.Subject)
	assert.Contains(t, f.Detail, "no such file or directory")
	assert.Equal(t, "sudo install -d -m 1777 '"+dir+"'", f.Fix)

	require.NoError(t, os.WriteFile(dir, nil, 0o600))
	assert.Contains(t, finding(t, reportOf(t, startDoctor(t, env...), exitFailed), doctor.Variables, doctor.Fail).Detail, "not a directory")

	require.NoError(t, errors.Join(os.Remove(dir), os.Mkdir(dir, 0o700)))
	assert.Equal(t, dir, finding(t, reportOf(t, startDoctor(t, env...), exitOK), doctor.Variables, doctor.OK).Detail)
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestDoctorKnowsAStaticBuild(t *testing.T) {
	skipWithDevice(t)
	tool := lab.Program(t, "cmd/rdmanet", "CGO_ENABLED=0")
	r := reportOf(t, lab.Loopback().Exec(t, lab.Options{}, tool, "doctor", "--json"), exitOK)
	build := finding(t, r, doctor.Build, doctor.Warn)
	assert.Equal(t, reason.StaticBuild, build.Code)
	assert.Contains(t, build.Detail, "CGO_ENABLED=0")
	assert.Equal(t, withoutRDMA, r.Transports)
}

func TestRDMADoctor(t *testing.T) {
	here, peer := lab.Guests(t)
	argv := []string{lab.Program(t, "cmd/rdmanet", "-tags=rdmanet_dlopen"), "doctor", "--json"}
	// altered runs doctor after commands whose mounts only it can see.
	altered := func(t *testing.T, commands, wrapper string) *lab.Process {
		return peer.Exec(t, lab.Options{Args: argv}, "unshare", "--mount", "sh", "-ec", commands+"; exec "+wrapper+` "$@"`, "sh")
	}

	t.Run("on Soft-RoCE", func(t *testing.T) {
		env := []string{"RDMANET_DESTINATIONS=10.0.0.0/8"}
		r := reportOf(t, here.Exec(t, lab.Options{Args: []string{"--require=rdma"}, Env: env}, argv...), exitOK)
		assert.Equal(t, withRDMA, r.Transports)
		assert.Contains(t, finding(t, r, doctor.Device, doctor.Warn).Detail, "slower than TCP")
		assert.Contains(t, finding(t, r, doctor.GIDs, doctor.OK).Detail, here.Addr().String())
		assert.Equal(t, "4096, on eth0 with 4200", finding(t, r, doctor.MTU, doctor.OK).Detail)
		for _, f := range r.Findings {
			assert.True(t, f.Status == doctor.OK || f.Check == doctor.Device, "%+v", f)
		}
	})
	t.Run("as a user with 64 KiB", func(t *testing.T) {
		r := reportOf(t, here.Exec(t, lab.Options{User: nobody, Memlock: 64 << 10}, argv...), exitFailed)
		requireCause(t, r, doctor.Memlock, reason.Memlock, "memlock=unlimited")
	})
	t.Run("as a user with 8 MiB", func(t *testing.T) {
		r := reportOf(t, here.Exec(t, lab.Options{User: nobody, Memlock: 8 << 20}, argv...), exitOK)
		assert.Equal(t, withRDMA, r.Transports)
		assert.Contains(t, finding(t, r, doctor.Memlock, doctor.Warn).Detail, "8 MiB")
	})
	t.Run("without providers", func(t *testing.T) {
		p := altered(t, "mount -t tmpfs none /etc/libibverbs.d; mount -t tmpfs none /usr/lib/*/libibverbs", "")
		requireCause(t, reportOf(t, p, exitFailed), doctor.Providers, reason.NoDevice, "ibverbs-providers")
	})
	t.Run("without permission", func(t *testing.T) {
		p := altered(t, "mount -t tmpfs none /mnt; cp -a /dev/infiniband/. /mnt; chmod 600 /mnt/uverbs*; mount --bind /mnt /dev/infiniband",
			"setpriv --reuid 65534 --regid 65534 --clear-groups")
		requireCause(t, reportOf(t, p, exitFailed), doctor.Permissions, reason.Permission, "chmod a+rw /dev/infiniband/uverbs")
	})
}
