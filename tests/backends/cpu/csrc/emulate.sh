#!/usr/bin/env bash
# Runs a static x86-64 program on an emulated CPU that has AVX-512 and VNNI, which QEMU cannot emulate.
# Bochs boots Debian's Linux with the program as its only process.
#
#   emulate.sh PROGRAM ARGUMENT...
set -euo pipefail
program=$(realpath "$1")
shift
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

mkdir disc root
linux=$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends/ { print $2; exit }')
apt-get -qq -o Acquire::Retries=5 -o APT::Sandbox::User="$(id -un)" download "$linux"
dpkg-deb --fsys-tarfile ./*.deb | tar --extract --to-stdout --wildcards './boot/vmlinuz-*' >disc/linux
cp "$program" root/init
(cd root && echo init | cpio --quiet --create --format=newc) >disc/initrd
cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 disc
# Linux distrusts Bochs's layout of the register state, with compaction or protection keys, and
# would turn AVX off for it. With Bochs's fast short moves, it hangs while it boots.
# When the program ends Linux panics, with its exit status, and the triple fault ends Bochs.
cat >disc/isolinux.cfg <<END
default linux initrd=initrd console=ttyS0,115200 quiet clearcpuid=xsaves,xsavec,pku,fsrm mitigations=off \
cryptomgr.notests panic=-1 reboot=triple UNDER_BOCHS=1 -- $*
END
genisoimage -quiet -o disc.iso -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table disc

cat >bochsrc <<END
cpu: model=corei7_icelake_u, ips=50000000, reset_on_triple_fault=0
megs: 256
display_library: term
ata0-master: type=cdrom, path=disc.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console.log
sound: driver=dummy
log: bochs.log
panic: action=fatal
END
printf 'continue\nquit\n' >commands # for the debugger that Debian's Bochs starts in
TERM=vt100 timeout 900 script --quiet --command "bochs -q -f bochsrc -rc commands" screen.log \
  </dev/null >/dev/null || true

if ! grep -aq 'Attempted to kill init! exitcode=0x00000000' console.log; then
  cat console.log >&2 || true
  tail -n 10 bochs.log >&2
  exit 1
fi
echo "Passed under Bochs: $*"
