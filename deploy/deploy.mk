# The package, and the checks of what is in deploy/. The Makefile at the root includes this.
TOOLS := $(TARGET)/tools
WITH_TOOLS := PATH="$(TOOLS)/usr/bin:$(TOOLS)/usr/sbin:$$PATH"

.PHONY: deb lint-deploy test-monitoring test-systemd test-install soak

deb: build
	bash deploy/debian/build.sh $(TARGET)/release $(TARGET)/debian

# systemd wants each unit's program to exist, and here only the units are checked.
lint-deploy: $(TOOLS)/unpacked
	rm -rf $(TARGET)/units && cp -r deploy/systemd $(TARGET)/units
	sed -i 's|^ExecStart=[^ ]*|ExecStart=/bin/true|' $(TARGET)/units/*
	cd $(TARGET)/units && systemd-analyze verify --recursive-errors=no --man=no \
		./baton.target ./baton-router.service ./baton-prefill@0.service ./baton-decode@0.service
	$(WITH_TOOLS) promtool check config deploy/monitoring/prometheus.yml
	$(WITH_TOOLS) promtool test rules deploy/monitoring/alerts.test.yml

test-monitoring: $(TOOLS)/unpacked
	@bash scripts/setup.sh browser
	cargo build --locked --workspace --all-targets
	$(WITH_TOOLS) cargo test --locked --workspace --test cluster -- --ignored monitoring::

test-systemd: deb
	bash scripts/systemd/run.sh $(TARGET)/debian/baton_*.deb

test-install:
	bash scripts/test-install.sh $(TARGET)

soak: build
	python3 bench/soak.py $(ARGS)

# Unpacked rather than installed, since installing it would start a server.
$(TOOLS)/unpacked:
	@bash scripts/setup.sh lists
	mkdir -p $(@D) && cd $(@D) && apt-get download -qq prometheus && \
		{ apt-get download -qq promtool 2>/dev/null || true; } && \
		for package in *.deb; do dpkg -x $$package .; done
	touch $@
